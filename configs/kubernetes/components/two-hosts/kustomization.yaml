# Makes the group two pods. For more pods, change `replicas` and --nnodes together.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: replace, path: /spec/replicas, value: 2}
      # A rolling update would wait for ever for a new pod 1, which the old pod 0 refuses.
      - {op: add, path: /spec/updateStrategy, value: {type: OnDelete}}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --nnodes=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--node-rank=$(RANK)"}
      # This is pod 0's full name, which that pod finds in its own /etc/hosts without waiting for DNS.
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --master-addr=$(GROUP)-0.$(GROUP)-hosts.$(NAMESPACE).svc.cluster.local
      # The timeout is long, because a pod may have to wait for a node, and for its image.
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --distributed-timeout-seconds=1800}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: RANK
          valueFrom:
            fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: GROUP
          valueFrom:
            fieldRef: {fieldPath: "metadata.labels['app.kubernetes.io/instance']"}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: NAMESPACE
          valueFrom:
            fieldRef: {fieldPath: "metadata.namespace"}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: JAXSERVE_CLUSTER_SECRET
          valueFrom:
            secretKeyRef: {name: jaxserve, key: cluster-secret}
