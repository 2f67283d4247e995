model:
  strategy: BatchNormOnly
