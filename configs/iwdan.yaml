model:
  strategy: IWDAN
