model:
  strategy: AFN
