"""Line searches: given a direction, they choose how far to go."""
