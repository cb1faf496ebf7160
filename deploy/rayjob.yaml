# One run on KubeRay, on a cluster that scales from zero and goes when the job ends. See docs/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rerank-ray
spec:
  entrypoint: python jobs/build.py --config ru_reranker_mega output=s3://BUCKET/runs/ru
  backoffLimit: 3  # a new attempt goes on from what the last one stored
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: &image REGISTRY/rerank-ray:0.1.0  # from deploy/Dockerfile
              env:  # the worker groups below, which KubeRay does not tell the job about
                - {name: RERANK_RAY_NODES, value: "[{CPU: 14, max_workers: 4}, {CPU: 32, GPU: 4, max_workers: 2}]"}
              envFrom: &credentials
                - secretRef: {name: rerank-ray}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, HF_TOKEN
              resources:
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray
                image: *image
                envFrom: *credentials
                resources:
                  limits: {cpu: "14", memory: 56Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                envFrom: *credentials
                resources:
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
