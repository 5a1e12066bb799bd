from fixtures import box, clean_process  # noqa: F401
