apiVersion: apps/v1
kind: Deployment
metadata:
  name: demo-operator
spec:
  replicas: 2
  strategy:
    # A ready replica has warm caches, so one is always there to take over.
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    spec:
      serviceAccountName: demo-operator
      # Ten seconds more than --shutdown-timeout, so that a stuck loop is named
      # in the log before the kubelet kills the process.
      terminationGracePeriodSeconds: 130
      # No runAsUser: the image has one, and OpenShift assigns its own.
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: demo-operator
      containers:
        - name: operator
          image: demo-operator:dev
          args:
            - --leader-elect-state-dir=/var/run/demo-operator
            - --shutdown-timeout=2m
            # The kubelet can send TERM twice for one stop.
            - --signal-debounce=10s
            - --metrics-bind-address=:8443
            - --metrics-secure
            - --health-probe-bind-address=:8081
            - --logging-format=json
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          ports:
            - name: metrics
              containerPort: 8443
            - name: probes
              containerPort: 8081
          readinessProbe:
            httpGet:
              path: /readyz
              port: probes
            periodSeconds: 2
          # It passes while caches sync and while the API server is away, so no
          # startup probe is needed. Finding a wedged elector takes a second.
          livenessProbe:
            httpGet:
              path: /livez
              port: probes
            timeoutSeconds: 5
          # No CPU limit, since throttling delays renewals. Memory grows with the
          # number of copies.
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: state
              mountPath: /var/run/demo-operator
      volumes:
        # It outlives the container, which is what lets a restarted one take the
        # Lease of its predecessor at once.
        - name: state
          emptyDir: {}
