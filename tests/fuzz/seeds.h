#pragma once

#include <string>
#include <vector>

namespace pt2kit::test {

std::vector<std::string> zip_seeds();
std::vector<std::string> archive_seeds();
std::vector<std::string> safetensors_seeds();
std::vector<std::string> pickle_seeds();
std::vector<std::string> package_seeds();
std::vector<std::string> packed_seeds();
std::vector<std::string> journal_seeds();
std::vector<std::string> graph_seeds();
std::vector<std::string> subclass_seeds();
std::vector<std::string> distcp_seeds();
std::vector<std::string> xor_seeds();
std::vector<std::string> channel_seeds();
std::vector<std::string> shards_seeds();
std::vector<std::string> replica_seeds();
std::vector<std::string> http_seeds();

}  // namespace pt2kit::test
