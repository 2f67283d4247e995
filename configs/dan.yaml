model:
  strategy: DAN
