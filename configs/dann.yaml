model:
  strategy: DANN
