# The study exactly: 2,250 runs of 20,000 ResNet-50 steps, which needs GPUs.
# Make the tables first with: dermadapt domains TABLE... --images DIR --out domains
source: domains/H.csv
targets:
  - domains/HA.csv
  - domains/HLH.csv
  - domains/HLP.csv
  - domains/B.csv
  - domains/BA.csv
  - domains/BLH.csv
  - domains/BLP.csv
  - domains/M.csv
  - domains/MA.csv
  - domains/MLH.csv
methods:
  - SourceOnly
  - {class_path: DAN, init_args: {linear: true}} # The estimator that the study's library defaults to.
  - JAN
  - DANN
  - ADDA
  - CDAN
  - BSP
  - AFN
  - MCC
folds: 5
seeds: [0, 1, 2, 3, 4]

# On a cluster:
# executor: {cluster: slurm, workers: 50, slurm_partition: gpu, gpus_per_node: 1, cpus_per_task: 8}
