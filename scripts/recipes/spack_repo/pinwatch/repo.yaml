repo:
  namespace: pinwatch
  api: v2.0
