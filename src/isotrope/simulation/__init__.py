"""The paper's two-dimensional sparse coding problem (§4 and Appendix B)."""
