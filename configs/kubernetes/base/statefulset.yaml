apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: jaxserve
spec:
  serviceName: jaxserve-hosts
  replicas: 1  # This counts the hosts of one group, and not replicas of the model.
  podManagementPolicy: Parallel  # Pod 0 is not ready until the others have joined.
  selector:
    matchLabels:
      app.kubernetes.io/name: jaxserve
      app.kubernetes.io/instance: jaxserve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: jaxserve
        app.kubernetes.io/instance: jaxserve  # It must be the StatefulSet's name, from which pod 0's is made.
    spec:
      terminationGracePeriodSeconds: 140  # It covers the preStop pause, --shutdown-timeout, and the exit.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: jaxserve
          image: example.invalid/jaxserve:unbuilt  # Build the Dockerfile, and name your image in your kustomization.
          command: [jaxserve, serve]
          args:
            - --host=0.0.0.0
            - --shutdown-timeout=120
          env:
            - {name: HOME, value: /tmp}
            - {name: HF_HOME, value: /weights}
            - {name: JAX_COMPILATION_CACHE_DIR, value: /compile-cache}
            - name: JAXSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxserve, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: jaxserve, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # /live answers from the first seconds, and all through a download, a compile and a recovery. The server
          # has a deadline of its own for each of those, and exits when only a restart can help.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop:  # Waits until the Service has stopped sending requests, which a draining server would refuse.
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: weights, mountPath: /weights}
            - {name: compile-cache, mountPath: /compile-cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: weights
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 40Gi}
    - metadata:
        name: compile-cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
