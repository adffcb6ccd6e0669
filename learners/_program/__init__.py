"""The train program, which draws whole windows and keeps the anomaly log."""
