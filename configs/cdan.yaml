model:
  strategy: CDAN
