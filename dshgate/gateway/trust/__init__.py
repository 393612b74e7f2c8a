"""What the deployer vouched for, and the record of what happened."""
