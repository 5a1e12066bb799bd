"""Commits and restores a set of named objects."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import threading
import time
import warnings
from typing import Any, Callable

from longboat import _generators
from longboat._state_decoder import Decoder, Later, Misfit, Rewinder, misfit
from longboat._state_encoder import Encoder, loader_of
from longboat._state_native import ANY_RANK, Core, InvalidState, Layout, Saved, StateError
from longboat._state_tensors import (
    Encoded,
    Entry,
    Fingerprint,
    Framework,
    Group,
    NumPy,
    Structure,
    are_same,
    to_json,
)

FORMAT = 1

# A commit that is not kept still encodes each object, so that it can be kept later. It passes over
# an object that takes longer than this, and longer than this share of a step.
SLOW_SECONDS = 0.0005
SLOW_SHARE = 0.002


class _Part:
    """One object, as of the last commit."""

    def __init__(self, encoder: Encoder, encode: Callable[[], Any]) -> None:
        self.encoder, self._encode = encoder, encode
        self.tree: Any = None
        self.is_stale = False  # the last commit passed over it
        self.structures: dict[Encoded, Structure] = {}  # as they were then
        self.seconds = [0.0, 0.0]  # of the last two times, since one may have filled a cache

    def encode(self) -> None:
        self.tree = self.encoder.run(self._encode)
        self.is_stale, self.structures = False, {}

    def encode_and_time(self) -> None:
        start = time.thread_time()
        self.encode()
        # Passing over it would not save the look at its structure.
        looking = sum(each.seconds for each in self.encoder.cache.values())
        self.seconds = [self.seconds[1], time.thread_time() - start - looking]


class Keeper:
    def __init__(
        self, directory: str, objects: dict[str, Any], position: Callable[[], Any]
    ) -> None:
        """`position` gives the position in the data."""
        self.directory, self.objects = directory, objects
        self._given_as_none = {name for name, value in objects.items() if value is None}
        self.process = os.getpid()
        self.core: Core | None = None
        self.step = 0
        self.rank, self.world_size = _place()
        self.frameworks: list[Framework] = [NumPy()]
        self.at_once: set[str] = set()  # tensors that have changed during their copy
        self.parts = {name: self._part(name) for name in objects}
        self.position = self._new_part(
            lambda encoder: encoder.encode(position(), "$data", ANY_RANK), False
        )
        self.steps: dict[str, _Part] = {}
        self.generators: _generators.States = {}
        self.checking_thread: int | None = None
        self.is_kept = True
        self._due_step = -1
        self._has_committed = self.has_stepped = False
        self._committed_at = time.perf_counter()
        self._roles: list[dict[int, int]] = []
        self._at_once_count = 0
        self._fingerprints: dict[Group, Fingerprint] = {}
        # What the library has. They keep the tensors alive while it copies.
        self._passed: list[Group] = []
        self._copying: dict[Group, Fingerprint] = {}
        self._initial: dict[str, Layout] = {}
        self._fit: dict[str, Any] = {"must_fit": "", "initial": {}}

    def _new_part(self, encode: Callable[[Encoder], Any], must_fit: bool) -> _Part:
        encoder = Encoder(self.frameworks, self.at_once)
        encoder.must_fit = must_fit
        return _Part(encoder, lambda: encode(encoder))

    def _part(self, name: str) -> _Part:
        return self._new_part(lambda encoder: encoder.encode(self.objects[name], name), True)

    def _all_parts(self) -> list[_Part]:
        return [*self.parts.values(), *self.steps.values(), self.position]

    def _groups(self) -> list[Group]:
        return [group for part in self._all_parts() for group in part.encoder.groups]

    def _entries(self) -> dict[str, Entry]:
        return {entry.name: entry for group in self._groups() for entry in group.entries}

    def _layouts(self) -> dict[str, Layout]:
        return {name: each.layout for name, each in self._entries().items() if each.must_fit}

    def _add_frameworks(self) -> None:
        for name in ("torch", "paddle"):
            if name in sys.modules and name not in self.steps:
                version = sys.modules[name].__version__
                if version.startswith("1."):
                    raise StateError(f"State needs {name} 2 or later, and this is {version}")
                module = importlib.import_module(f"longboat._state_{name}")
                framework = getattr(module, name.capitalize())(self._before_step)
                self.frameworks.append(framework)
                self.steps[name] = self._new_part(framework.encode_step, False)

    def inspect(self) -> None:
        """Refuses what cannot be stored."""
        self._add_frameworks()
        for part in self.parts.values():
            part.encode()
        self._initial = self._layouts()

    def check(self, name: str, value: Any) -> None:
        if name in self._given_as_none and loader_of(value):
            raise TypeError(
                f"`{name}` was None when the State was made, so a restart would have no "
                f"{type(value).__name__} to restore; give one at the start, or set its state_dict()"
            )
        self._add_frameworks()
        Encoder(self.frameworks, set()).encode(value, name)

    def open(self, every: int, keep: int, save_interval: float) -> None:
        options = every, keep, save_interval, self.rank, self.world_size
        self.core = Core(os.fsencode(self.directory), *options)
        self.core.set_check(self._is_copy_good)
        for framework in self.frameworks:
            framework.on_open()

    def _core(self) -> Core:
        if self.process != os.getpid():
            raise StateError("a State cannot be used in a forked child")
        if self.core is None:
            raise StateError(
                f"the State in {self.directory} is closed, or a newer one there has replaced it"
            )
        return self.core

    # Restoring

    def restore(self) -> tuple[Any, Decoder] | None:
        """The position in the data and what decoded it, or None if there is no step."""
        core = self._core()
        while saved := core.restore_begin():
            try:
                decoder, finish = self._decode(saved)
                for framework in self.frameworks:
                    framework.synchronize()
                core.pass_table("read", b"".join(entry.pack() for entry in decoder.targets))
                if core.ask("restore_end"):
                    self.step = saved.step
                    return finish(), decoder
            except Misfit as error:
                raise InvalidState(
                    f"step {saved.step} in {self.directory} does not fit this script: {error}. "
                    "Undo the change, or give the State another directory to start afresh"
                ) from error.__cause__
        return None

    def _decode(self, saved: Saved) -> tuple[Decoder, Later]:
        metadata = json.loads(saved.metadata or "{}")
        version = metadata.get("python_format")
        if version is None:
            raise Misfit("it was not saved by longboat.State")
        if version > FORMAT:
            raise StateError(f"{self.directory} has format {version}; it needs a newer Longboat")
        for name in ("torch", "paddle"):
            if name in metadata["generators"]:  # the script will import it
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
        self._add_frameworks()
        self._check_fit(metadata, saved.layouts)
        rank = self.rank if self.world_size else _from_environment("RANK", "PADDLE_TRAINER_ID", 0)
        size = self.world_size or _from_environment("WORLD_SIZE", "PADDLE_TRAINERS_NUM", 1)
        decoder = Decoder(
            self.frameworks, saved.layouts, rank if rank >= saved.world_size else None
        )
        decoder.known = self._entries()
        decoder.has_other_world_size = size != saved.world_size
        objects = self._decode_objects(decoder, metadata["objects"])
        steps = [
            framework.decode_step(decoder, metadata["step"][framework.name])
            for framework in self.frameworks
            if framework.name in metadata["step"]
        ]
        position = decoder.decode(metadata["data"], None, "$data")

        def finish() -> Any:
            objects()
            for step in steps:
                step()
            if decoder.overridden and rank == 0:
                print(
                    f"longboat: {'; '.join(decoder.overridden)} when the run began; the saved "
                    "values are restored, so change `param_groups` afterwards or start afresh",
                    file=sys.stderr,
                    flush=True,
                )
            self.at_once.update(metadata["at_once"])
            _generators.restore_global(metadata["generators"], decoder.new_rank)
            self.generators = _generators.get_states(_generators.on_host_and_devices())
            return position()

        return decoder, finish

    def _decode_objects(self, decoder: Decoder, trees: dict[str, Any]) -> Later:
        values = {
            name: decoder.decode(trees[name], self.objects[name], name) for name in self.parts
        }
        return lambda: self.objects.update({name: value() for name, value in values.items()})

    def _check_fit(self, metadata: dict[str, Any], layouts: dict[str, Layout]) -> None:
        """Tensors may come, go and change shape in a run. Each must be as it was when the saved
        run made its State, or as it was saved."""
        for name in metadata["objects"].keys() ^ self.objects.keys():
            where = "there, but not in the script" if name not in self.objects else "only here"
            raise Misfit(f"the State has `{name}` {where}")
        saved = {name: layouts[name] for name in metadata["must_fit"].split("\n") if name}
        initial = {
            **saved,
            **{k: v and Layout(v[0], tuple(v[1])) for k, v in metadata["initial"].items()},
        }
        for name in {**self._initial, **initial}:
            if self._initial.get(name) not in (initial.get(name), saved.get(name)):
                raise misfit(name, saved.get(name) or initial.get(name), self._initial.get(name))

    def remember(self, with_generators: bool = True) -> Callable[[], bool]:
        """Returns a function that undoes changes since now. It answers False, and does nothing, if
        an optimizer has stepped or a large tensor has changed."""
        parts = {name: self._part(name) for name in self.parts}
        for part in parts.values():
            part.encode()
        groups = [group for part in parts.values() for group in part.encoder.groups]
        fingerprints = {group: group.watch.fingerprint() for group in groups}
        entries = {entry.name: entry for group in groups for entry in group.entries}
        objects = dict(self.objects)

        def rewind() -> bool:
            if self.has_stepped or _has_changed(fingerprints):
                return False
            self.objects.update(objects)
            trees = json.loads(to_json({name: part.tree for name, part in parts.items()}))
            self._decode_objects(Rewinder(self.frameworks, entries), trees)()
            if with_generators:
                self.rewind_generators()
            fingerprints.update({group: group.watch.fingerprint() for group in groups})
            return True

        return rewind

    def rewind_generators(self) -> None:
        _generators.restore_global(self.generators)

    # Committing

    def commit(self) -> None:
        core = self._core()
        is_due = core.ask("is_due")
        self._encode(is_due)
        if is_due:
            self.wait()
            self._pass()
        core.call("commit")
        self.step = core.step()
        self.is_kept, self.has_stepped = is_due, False
        self._due_step = self.step if is_due else -1
        self._committed_at = time.perf_counter()

    def _encode(self, is_due: bool) -> None:
        self._add_frameworks()
        is_first, self._has_committed = not self._has_committed, True
        if is_first:
            for framework in self.frameworks:
                framework.on_first_commit()
        if is_due or is_first:
            self._update_flags()
        self.is_kept = True  # if this fails, the last commit can no longer be kept
        slow = max(SLOW_SECONDS, SLOW_SHARE * (time.perf_counter() - self._committed_at))
        for part in self.parts.values():
            part.is_stale = not is_due and min(part.seconds) > slow
            if part.is_stale:
                part.structures = {each: each.structure() for each in part.encoder.cache.values()}
            else:
                part.encode_and_time()
        for part in (*self.steps.values(), self.position):
            part.encode()
        self.generators = _generators.get_states(_generators.on_host_and_devices())
        self._fingerprints = {
            group: group.watch.fingerprint(is_fresh=not part.is_stale)
            for part in self._all_parts()
            for group in part.encoder.groups
        }
        for group, fingerprint in self._fingerprints.items():
            group.watch.note_step(fingerprint)
        if is_first:
            self._warn_of_missing_scheduler()

    def _warn_of_missing_scheduler(self) -> None:
        paths = [path for each in self.frameworks for path in each.scheduled_optimizers()]
        # By its key, since another object's state dict may hold the scheduler's.
        if paths and "last_epoch" not in to_json({k: v.tree for k, v in self.parts.items()}):
            warnings.warn(
                f"`{paths[0]}` has a learning rate scheduler that the State lacks, so a restart "
                "would begin its schedule again; give it to the State too",
                stacklevel=5,
            )

    def may_miss_a_step(self) -> bool:
        """Whether a step might have begun since the last commit, with no sign of it."""
        parts = self.parts.values()
        return any(group.watch.may_miss_a_step() for x in parts for group in x.encoder.groups)

    def _update_flags(self) -> None:
        roles = [framework.roles() for framework in self.frameworks]
        is_same = are_same(roles, self._roles)
        if is_same and len(self.at_once) == self._at_once_count:
            return
        self._roles, self._at_once_count = roles, len(self.at_once)
        merged = {address: flags for each in roles for address, flags in each.items()}
        for part in self._all_parts():
            part.encoder.roles = merged
            part.encoder.cache.clear()
            part.seconds = [0.0, 0.0]

    def _pass(self) -> None:
        """Gives the library the last commit."""
        core, groups = self._core(), self._groups()
        for group in groups:
            for entry in group.staged:
                entry.fill(entry.source)  # type: ignore[misc]
        if groups != self._passed:
            core.pass_table("set_tensors", b"".join(group.table for group in groups))
            self._passed = groups
            now = self._layouts()
            changed = (name for name, _ in self._initial.items() ^ now.items())
            initial = {name: self._initial.get(name) for name in changed}
            self._fit = {"must_fit": "\n".join(now), "initial": initial}
        if any(group.is_on_gpu for group in groups):
            core.call("set_stream", max(each.stream() for each in self.frameworks))
        metadata = {
            "python_format": FORMAT,
            "objects": {name: part.tree for name, part in self.parts.items()},
            "step": {name: part.tree for name, part in self.steps.items()},
            "data": self.position.tree,
            "generators": self.generators,
            **self._fit,
            "at_once": sorted(self.at_once),
        }
        core.call("set_metadata", to_json(metadata).encode())
        self._copying = self._fingerprints

    def _note_changes(self, fingerprints: dict[Group, Fingerprint]) -> bool:
        spoiled = [name for group, old in fingerprints.items() for name in group.spoiled(old)]
        self.at_once.update(spoiled)
        return bool(spoiled)

    def _is_copy_good(self) -> bool:
        """Called on the copying thread."""
        self.checking_thread = threading.get_ident()
        try:
            is_good = not self._note_changes(self._copying)
        except Exception:
            is_good = False
        finally:
            self.checking_thread = None
        if not is_good and self._copying is self._fingerprints:
            self.is_kept = False
        return is_good

    def wait(self) -> None:
        self._core().call("wait")
        self._copying = {}

    def _before_step(self) -> None:
        if self.core is None or self.process != os.getpid():
            return
        copying = self._copying
        self.wait()
        if not self.has_stepped:
            self._note_changes(copying)  # a change that missed this copy may hit the next
        self.has_stepped = True

    def keep_last(self, is_between_steps: bool) -> bool:
        """Whether the last commit is kept now. Changes to NumPy's arrays and to objects that the
        commit passed over may go unnoticed, so these need the script to be between two steps."""
        if self._copying:
            # Unlike wait(), this waits for the copy alone, and for no other rank.
            self._core().pass_table("set_tensors", b"".join(each.table for each in self._passed))
            self._copying = {}
        stale = [part for part in self.parts.values() if part.is_stale]
        groups = [group for part in self.parts.values() for group in part.encoder.groups]
        is_certain = not stale and all(group.watch.is_certain for group in groups)
        if self.is_kept:
            # The library takes it again if it had no memory, or if the ranks' round has failed.
            is_intact = self._due_step == self.step and not self.has_stepped
            is_intact = is_intact and (is_certain or is_between_steps)
            if is_intact and not _has_changed(self._fingerprints):
                self._core().call("keep")
            return True
        if self.has_stepped or _has_changed(self._fingerprints):
            return False
        if not all(each.has(old) for part in stale for each, old in part.structures.items()):
            return False
        if not (is_certain or is_between_steps):
            return False
        for part in stale:
            part.encode()
        self._fingerprints = {group: group.watch.fingerprint() for group in self._groups()}
        self._pass()
        self.is_kept = True
        self._core().call("keep")
        self._copying = {}
        return self.is_kept

    def set_in_loop(self, is_in_loop: bool) -> None:
        """A failure outside the loop is no reason to go back to an older step."""
        if self.core and self.process == os.getpid():
            self.core.call("set_in_loop", is_in_loop)

    def set_step(self, step: int) -> None:
        self._core().call("set_step", step)
        self.step = step

    def save(self) -> None:
        self._core().call("save")

    def free(self) -> None:
        for framework in self.frameworks:
            framework.close()
        core, self.core = self.core, None
        if core:
            core.call("free")


def _has_changed(fingerprints: dict[Group, Fingerprint]) -> bool:
    return any(group.watch.fingerprint() != old for group, old in fingerprints.items())


def _from_environment(name: str, other: str, default: int) -> int:
    return int(os.environ.get(name) or os.environ.get(other) or default)


def _place() -> tuple[int, int]:
    """The rank and the world size, or zeros to leave them to the environment."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    dist = sys.modules.get("paddle.distributed")
    if dist and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 0
