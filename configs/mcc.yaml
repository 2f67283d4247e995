model:
  strategy: MCC
