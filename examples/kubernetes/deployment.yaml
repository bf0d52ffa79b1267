# Plain servers behind a Service or any gateway, with no Ray. Build the image from docker/cuda.Dockerfile, and make
# the secret first:
#   kubectl create secret generic polyrank --from-literal=POLYRANK_ADMIN_KEY=... --from-literal=PGPASSWORD=... \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: polyrank
spec:
  replicas: 2
  selector:
    matchLabels: {app: polyrank}
  template:
    metadata:
      labels: {app: polyrank}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9000"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60  # above the pause below plus --drain-seconds
      containers:
        - name: polyrank
          image: polyrank-cuda
          command: [polyrank, serve]
          args:
            - Qwen/Qwen3-8B
            - --device=cuda  # without it, a pod that cannot reach its GPU would serve from the CPU
            - --host=0.0.0.0
            - --metrics-port=9000
            - --log-format=json
            - --database-url=postgresql://polyrank@postgres/polyrank
            - --storage-url=s3://my-bucket/polyrank
          envFrom:
            - secretRef: {name: polyrank}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9000}
          resources:
            limits: {nvidia.com/gpu: 1}  # the product of the parallel sizes
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:  # an engine that has died, or has lost a rank, does not come back by itself
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}  # until the gateway has stopped sending requests here
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}  # for NCCL
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: polyrank
spec:
  selector: {app: polyrank}
  ports:
    - {name: http, port: 80, targetPort: http}
