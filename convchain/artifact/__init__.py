"""What emitters and the runtime must agree on: metadata, and the formats of artifacts."""
