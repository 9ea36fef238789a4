"""Local learning coefficients: weight restrictions, losses, SGLD and curvature."""
