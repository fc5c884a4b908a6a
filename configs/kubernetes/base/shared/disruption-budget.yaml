# A group that loses one pod has none that is ready. So the rest of that group may be evicted too, and no other group.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jaxserve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: jaxserve
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
