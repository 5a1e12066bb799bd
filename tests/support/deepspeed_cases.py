"""DeepSpeed's engines, in a State and under the Trainer, killed and started again. See adapted.py.

The first argument is `engine` or `trainer`."""

import hashlib
import os
import sys
from functools import partial

import adapted
import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # which takes seconds, and each start needs
import torch
from adapted import Rows, check_exact, new_directory, output, run
from resuming import raises
from torch import nn

import longboat

# It would compile its collectives for shared memory, which takes a minute.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# It asks for instructions that few CPUs have, and that PyTorch does without.
deepspeed.get_accelerator().is_fp16_supported = lambda: True


def config(stage, precision=None, **zero):
    scaling = {"initial_scale_power": 17, "loss_scale_window": 2} if precision == "fp16" else {}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **zero},
        **({precision: {"enabled": True, **scaling}} if precision else {}),
    }


def digest(module):
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        tensors = [each.float().numpy().tobytes() for each in module.state_dict().values()]
    return hashlib.sha1(b"".join(tensors)).hexdigest()


class Centering(nn.LayerNorm):
    """It has a buffer, and unlike BatchNorm takes any precision."""

    def __init__(self):
        super().__init__(4)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean += 0.1 * (x.detach().mean(0) - self.mean)
        return super().forward(x - self.mean.to(x.dtype))


def initialize(settings):
    deepspeed.init_distributed("gloo")
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), Centering())
    model.append(adapted.layers(37))
    groups = [{"params": model[1].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
    warm_up = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 6}}
    return deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config={**settings, "scheduler": warm_up}
    )


def micro_step(engine):
    x = torch.randn(4, 4).to(next(engine.parameters()).dtype)
    engine.backward(engine(x).float().sub(1).square().mean())
    engine.step()


def train(start, settings):
    engine, optimizer, _, scheduler = initialize(settings)
    torch.manual_seed(engine.global_rank)
    objects = {"optimizer": optimizer, "model": engine, "scheduler": scheduler}
    state = None if start.is_plain else longboat.State(every=1, **objects)
    for step in range(state.step if state else 0, 10):
        micro_step(engine)
        micro_step(engine)
        start.steps.append(step + 1)
        start.reach("step", step + 1)
        if state:
            state.commit()
    if state:
        state.close()
    return [digest(engine.module), engine.global_steps, engine.skipped_steps, engine.get_lr()]


def check_engines():
    for settings in (
        config(0),
        config(0, "bf16"),
        config(0, "fp16"),
        config(1),
        {**config(1, "bf16"), "data_types": {"grad_accum_dtype": "fp32"}},
        config(2, "fp16"),
        config(3, "bf16", stage3_param_persistence_threshold=40),
    ):
        check_exact(partial(train, settings=settings), [("step", 5)], ranks=2)


def check_other_settings_do_not_fit():
    directory = new_directory()
    run(partial(train, settings=config(2)), directory, ("step", 3), ranks=2)
    run(partial(train, settings=config(2)), directory, ranks=3, fails=True)
    assert any("world size has changed" in output(directory, rank) for rank in range(3))
    run(partial(train, settings=config(3)), directory, ranks=2, fails=True)
    assert any("does not fit" in output(directory, rank) for rank in range(2))


def check_refusals():
    def case(_):
        engine, optimizer, _, _ = initialize(config(3))
        with raises(TypeError, "ZeRO-3", "engine"):
            longboat.State(model=engine.module)
        with raises(TypeError, "optimizer", "engine"):
            longboat.State(optimizer=optimizer)
        state = longboat.State(engine=engine)
        micro_step(engine)
        with raises(longboat.InvalidState, "accumulating"):
            state.commit()

    run(case, new_directory(), ranks=2)


def check_trainer():
    import accelerate
    import trainer_cases

    def case(start, stage):
        # Left to itself on CPUs, accelerate gives up either DeepSpeed or the other ranks.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        accelerate.PartialState(backend="gloo")
        options = {"deepspeed": config(stage), "use_cpu": False}
        options["accelerator_config"] = {"use_configured_state": True}
        trainer = trainer_cases.make(start, Rows(57, noise=0.1), **options, **saving)
        trainer.train(resume_from_checkpoint=not start.is_plain)
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        return [digest(trainer.model), trainer.state.global_step]

    saving = {"save_strategy": "steps", "save_steps": 3}
    for stage in (2, 3):
        check_exact(partial(case, stage=stage), [("step", 3), ("step", 8)], ranks=2)


CHECKS = {
    "engine": [check_engines, check_other_settings_do_not_fit, check_refusals],
    "trainer": [check_trainer],
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for check in CHECKS[sys.argv[1]]:
        check()
