# Removes the objects that replicas share, so that those can be included once for all replicas.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata: {name: jaxserve}
  - patch: |
      $patch: delete
      apiVersion: policy/v1
      kind: PodDisruptionBudget
      metadata: {name: jaxserve}
