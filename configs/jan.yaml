model:
  strategy: JAN
