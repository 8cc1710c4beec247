# Three ranks, one in each pod. A pod that is started again rejoins the others, whichever rank it has.
#
#   kubectl create secret generic train --from-file=secret=<(openssl rand -hex 32)
#   kubectl apply -f deploy/kubernetes.yaml
#
# The service has no address of its own. It gives pod 0 the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 20
  # A pod's successor starts only when the pod has ended, so that no two processes have one rank.
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      containers:
        - name: rank
          image: unisono-elastic
          imagePullPolicy: IfNotPresent
          command: [elastic]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "3"
            - name: UNISONO_RENDEZVOUS
              value: train-0.train:29600
            # A job that is applied anew has another id, and so takes no pod of the last one in.
            - name: UNISONO_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: UNISONO_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
