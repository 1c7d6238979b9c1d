apiVersion: v2
name: nsqshard
description: Keyed, ordered, elastic consumer groups for stock NSQ
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"    # for sidecar containers
