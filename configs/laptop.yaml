# The study's grid on frozen features, so that only the neck, head and strategy train.
source: domains/H.csv
# MU is not a domain of the study, and `dermadapt domains` does not make it. Drop it, or use M.
targets: [domains/HA.csv, domains/HLH.csv, domains/HLP.csv, domains/BLP.csv, domains/MU.csv]
methods:
  [SourceOnly, DAN, JAN, DANN, ADDA, CDAN, BSP, AFN, MCC, BatchNormOnly, IWDAN, Neighbours]
folds: 5
seeds: [0, 1, 2, 3, 4]
model:
  backbone: {name: convnext_tiny.fb_in22k, layers: [-2, -1], pools: [centre]}
  trainable_blocks: 0
data:
  steps_per_epoch: 40
trainer:
  max_epochs: 5
