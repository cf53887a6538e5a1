# Three trials under `syncd run`. A pod that replaces another restores its trial and goes on.
# Fill in REGISTRY, BUCKET and MLFLOW_HOST, and apply it with account.yaml.
apiVersion: batch/v1
kind: Job
metadata:
  name: line-fit
spec:
  completionMode: Indexed  # the index names the trial; a pod's name changes
  completions: 3
  parallelism: 3
  backoffLimit: 6
  podReplacementPolicy: Failed  # not while the old pod still uploads
  podFailurePolicy:
    rules:
      - action: Ignore  # an eviction uses up no retry
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      serviceAccountName: syncd
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: REGISTRY/syncd
          # `syncd run` ends with the trainer's code, and a trainer that saves on SIGTERM often
          # gives 0. The Job would count that as done, so after SIGTERM this shell gives 143.
          command:
            - /bin/sh
            - -c
            - |
              trap 'kill -TERM $!; until wait; do :; done; exit 143' TERM
              "$@" &
              wait $!
            - sh
          args:
            - syncd
            - run
            - /data
            - --trial=lr-1e-$(JOB_COMPLETION_INDEX)
            - --grace=55s
            - --listen=0.0.0.0:9464
            - --latest-checkpoint
            - --
            - python
            - /app/train.py
            - /data
            - 1e-$(JOB_COMPLETION_INDEX)
            - "3000"
          env:
            - {name: SYNCD_EXPERIMENT, value: line-fit}
            - {name: SYNCD_TO, value: "s3://BUCKET/line-fit"}
            - {name: SYNCD_TRACK, value: "mlflow://line-fit"}
            - {name: SYNCD_STATE, value: /state}
            - {name: MLFLOW_TRACKING_URI, value: "http://MLFLOW_HOST:5000"}
          envFrom:
            - secretRef: {name: tracker, optional: true}  # MLFLOW_TRACKING_TOKEN or WANDB_API_KEY
          ports: [{name: metrics, containerPort: 9464}]
          # No liveness probe: it would kill the trainer, and `syncd run` restarts a hung daemon.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          resources:
            requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 10Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
