apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../overlays/cpu]
components: [../../components/replica]
namePrefix: a-
labels:
  - pairs: {app.kubernetes.io/instance: a-jaxserve}
    includeSelectors: true
