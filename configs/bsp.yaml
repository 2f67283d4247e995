model:
  strategy: BSP
