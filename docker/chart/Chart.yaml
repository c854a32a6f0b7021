apiVersion: v2
name: shardfeed
description: Serve PyTorch datasets to trainers over gRPC, with the same batches whatever crashes
version: 0.2.0
kubeVersion: ">=1.27.0-0"
