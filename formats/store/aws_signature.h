#pragma once

#include "formats/store/aws_credentials.h"

namespace pt2kit {

/// The headers that sign a request for S3 by Signature Version 4. Its URL must be canonical: the path escaped, and the
/// query escaped and sorted. libcurl can sign, but from 8.14 on it refuses keys with dots for parts and misreads a plus
/// in a query. The body is hashed, unless the request has its own x-amz-content-sha256.
std::vector<std::string> signature_headers(const HttpRequest& request, const AwsCredentials& credentials,
                                           const std::string& region, Time time);

}  // namespace pt2kit
