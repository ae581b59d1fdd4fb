# One server with durable updates. docs/guides/serve.md says how to build the image and make the secret.
# Each pod keeps its own updates, so before raising `replicas`, give them a stream to follow: --follow=redis://...
apiVersion: v1
kind: Service
metadata:
  name: ctr
spec:
  selector:
    app: ctr
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# Gives each pod a name, such as ctr-0.ctr-pods, for a refresh or an export that must reach that very pod.
apiVersion: v1
kind: Service
metadata:
  name: ctr-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a pod that is not ready may be the one that needs the refresh
  selector:
    app: ctr
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ctr
spec:
  serviceName: ctr-pods
  replicas: 1
  selector:
    matchLabels:
      app: ctr
  template:
    metadata:
      labels:
        app: ctr
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40  # the pause below, then --drain-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: registry.example.com/cpu-tbe:TAG  # as you pushed it
          args: [serve, /models/ctr, --workers=2, --watch=30]
          env:
            - name: CPU_TBE_WRITE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: ctr-tokens
                  key: write
          ports:
            - name: http
              containerPort: 8000
          startupProbe:  # the port opens once the model is loaded and its kernels are compiled
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # go on answering until the service has stopped sending requests here
              exec:
                command: [sleep, "5"]
          resources:  # a refresh holds two copies of the tables
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: state, mountPath: /state}
      volumes:
        - name: models  # holds ctr/1, ctr/2 and so on
          persistentVolumeClaim:
            claimName: models
            readOnly: true
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
