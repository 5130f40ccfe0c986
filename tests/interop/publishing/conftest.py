from stores import minio, s3, seaweed, web  # noqa: F401
