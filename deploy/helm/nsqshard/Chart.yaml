apiVersion: v2
name: nsqshard
description: Keyed, ordered, elastic consumer groups for stock NSQ
version: 0.1.1
appVersion: 0.1.1
kubeVersion: ">=1.29.0-0"    # for sidecar containers
