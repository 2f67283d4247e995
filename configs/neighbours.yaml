model:
  strategy: Neighbours
