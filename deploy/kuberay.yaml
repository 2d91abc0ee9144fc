# A Ray cluster for quantmesh. Replace the image with your build of deploy/Dockerfile.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: quantmesh
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # the head keeps the controller and the gateway, and no ranks
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: ray
            image: quantmesh
            env: &environment
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: quantmesh-ray, key: token}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: openai, containerPort: 8000}
              - {name: grpc, containerPort: 50051}
            resources:
              limits: {cpu: "2", memory: 4Gi}
  autoscalerOptions:
    env: *environment
  workerGroupSpecs:
    - groupName: workers
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: quantmesh
              env: *environment
              resources:
                limits: {cpu: "8", memory: 32Gi} # the store counts against this; add nvidia.com/gpu for GPUs
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 24Gi}
