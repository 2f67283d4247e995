# Every layer trains, at a size for two cores. With one fold, each whole target is scored.
source: domains/H.csv
# MU is not a domain of the study, and `dermadapt domains` does not make it. Drop it, or use M.
targets: [domains/HA.csv, domains/HLH.csv, domains/HLP.csv, domains/BLP.csv, domains/MU.csv]
methods: [SourceOnly, DAN, JAN, DANN, ADDA, CDAN, BSP, AFN, MCC, BatchNormOnly]
folds: 1
seeds: [0, 1]
model:
  backbone: resnet18.a1_in1k
data:
  image_size: 96
  steps_per_epoch: 50
  validation_share: 0.1
trainer:
  max_epochs: 4
executor:
  workers: 2
