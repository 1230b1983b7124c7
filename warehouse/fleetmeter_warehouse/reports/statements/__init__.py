"""What the hardware cost, and the monthly statement."""
