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
      # The replicas share a node only if there is no other. If the other nodes
      # are full, the second replica stays Pending.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          # Do not wait for room on a control plane node or a cordoned one.
          nodeTaintsPolicy: Honor
          # Count each revision apart. Otherwise the old Pods balance the new ones
          # during a rollout, and both new ones can end up on one node.
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: demo-operator
      containers:
        - name: operator
          image: demo-operator:dev
          args:
            - --leader-elect-state-dir=/var/run/demo-operator
            - --leader-elect-watch-holder-pod
            # It must be this container's name. Without it, an injected sidecar or
            # `kubectl debug` would make a takeover wait for the Lease to expire.
            - --leader-elect-container-name=operator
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
            - name: POD_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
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
          # It passes while caches sync and while the API server is away. Finding
          # a wedged elector takes a second.
          livenessProbe:
            httpGet:
              path: /livez
              port: probes
            timeoutSeconds: 5
            # The probes are served once the self-signed certificate has been made,
            # which is slow on a node that is short of CPU.
            initialDelaySeconds: 60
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
        # It outlives the container, which is what lets a restarted one free the
        # Lease of its predecessor at once.
        - name: state
          emptyDir: {}
