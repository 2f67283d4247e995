model:
  strategy: ADDA
