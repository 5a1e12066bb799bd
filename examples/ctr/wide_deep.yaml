# The wide-and-deep model. In a directory that has this one's Python files, data/train and data/test:
#
#     longboat submit -m wide_deep.yaml
workspace: .
mode: laptop

runner:
- name: laptop
  class: local_cluster_train
  command: python train_wide_deep.py
  device: cpu
  server_num: 2
  worker_num: 2
  epochs: 4

phase:
- name: train
  model: "{workspace}/model_torch.py"  # or model_paddle.py
  dataset_name: train
  test_dataset_name: test
  thread_num: 1

dataset:
- name: train
  type: DataLoader
  data_path: "{workspace}/data/train"
  batch_size: 128

- name: test
  type: DataLoader
  data_path: "{workspace}/data/test"

hyper_parameters:
  optimizer:
    class: Adagrad
    learning_rate: 0.05
  dense_learning_rate: 0.002
  sparse_feature_dim: 8
