"""PointFlow (Yang et al. 2019) on hk_ode. The command line is public; these modules are not."""
