# Replicas on KubeRay, with affinity routing and autoscaling. The image and the secret are those of deployment.yaml.
# The API is at port 8000 of the Service polyrank-serve-svc.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: polyrank
spec:
  serveConfigV2: |
    applications:
      - name: polyrank
        import_path: polyrank.cli.ray_service:build
        route_prefix: /
        args:
          flags:
            - Qwen/Qwen3-8B
            - --device=cuda
            - --replicas=2
            - --max-replicas=8
            - --replica-cpus=4
            - --database-url=postgresql://polyrank@postgres/polyrank
            - --storage-url=s3://my-bucket/polyrank
        deployments:
          - name: gateway
            num_replicas: 2
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: polyrank-cuda
              envFrom:
                - secretRef: {name: polyrank}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: polyrank-cuda
                envFrom:
                  - secretRef: {name: polyrank}
                resources:
                  limits: {cpu: 6, memory: 64Gi, nvidia.com/gpu: 1}  # GPUs: the product of the parallel sizes
