# The factorisation machine. In a directory that has ctr-fm, data/train and data/test:
#
#     longboat submit -m config.yaml                                 two servers and two trainers
#     longboat submit -m config.yaml -b backend.yaml --mode cluster  the same job on a cluster
workspace: .
mode: laptop

runner:
- name: laptop
  class: local_cluster_train
  command: ./ctr-fm
  device: cpu
  server_num: 2
  worker_num: 2
  phases: [train]
  epochs: 4

# For checkpoints, add a save_checkpoint_path that all servers see.
- name: cluster
  class: cluster_train
  command: ./ctr-fm
  device: cpu
  distribute_strategy: async
  phases: [train]
  epochs: 4

# These two train in one process, and score what it saved: --mode alone, then --mode score.
- name: alone
  class: train
  command: ./ctr-fm
  device: cpu
  phases: [train]
  epochs: 4
  save_checkpoint_path: "{workspace}/checkpoints"
  save_checkpoint_interval: 2

- name: score
  class: infer
  command: ./ctr-fm
  device: cpu
  init_model_path: "{workspace}/checkpoints"
  phases: [test]

phase:
- name: train
  model: "{workspace}/ctr-fm"
  dataset_name: train
  test_dataset_name: test
  thread_num: 2

- name: test
  model: "{workspace}/ctr-fm"
  dataset_name: test
  thread_num: 1

# With no sparse_slots, the slots are those of the first sample.
dataset:
- name: train
  type: QueueDataset
  data_path: "{workspace}/data/train"
  batch_size: 128

- name: test
  type: QueueDataset
  data_path: "{workspace}/data/test"
  batch_size: 128

hyper_parameters:
  optimizer:
    class: Adagrad
    learning_rate: 0.05
  sparse_feature_dim: 8
  reg: 0.01
