"""Any scikit-learn classifier as a learner."""
