"""The camera loop: its camera, detections, protocols, policy and recording."""
