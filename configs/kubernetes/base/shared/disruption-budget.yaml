# When a group loses one pod, none of its pods is ready. The rest of that group may then be evicted, but no other group.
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
