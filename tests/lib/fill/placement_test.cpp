#include "lib/fill/placement.h"
#include "formats/support/text.h"
#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

/// The devices of a model's weights once they are placed.
std::string placed(Target target, const MaterializeOptions& options) {
  check_place_keys(target, {0}, options);
  Faults faults;
  place_weights(target.models[0], Placement(target.models[0], options), faults);
  faults.refuse_if_any("cannot place");
  std::vector<std::string> devices;
  for (const Weight& weight : target.models[0].weights) devices.push_back(weight.meta.device.text());
  return join(devices, " ");
}

TEST_CASE("the longest module prefix places a weight, by whole parts of its name") {
  Target target;
  for (const char* name : {"net.a.w", "net.ab.w", "head.w"}) add_weight(target, name, {0});
  CHECK(placed(target, {.device = "cuda:0", .place = {{"net.a", "cuda:2"}, {"net", "cuda:1"}}}) ==
        "cuda:2 cuda:1 cuda:0");
  CHECK(placed(target, {.place = {{"cpu", "cuda:3"}, {"model:head.", "cpu"}}}) == "cuda:3 cuda:3 cpu");
  CHECK_FAILS_AS(placed(target, {.place = {{"ne", "cpu"}}}), not_found, "ne: it is not a model");
}

TEST_CASE("what a GPU model keeps on the CPU stays there") {
  Target target;
  add_weight(target, "table", {0});
  add_weight(target, "w", {0}).expected_device = {"cuda", 0};
  CHECK(placed(target, {.device = "cuda:1"}) == "cpu cuda:1");
}

TEST_CASE("placing one name of a tie places the tensor, and two places are refused") {
  Target target;
  add_weight(target, "emb.w", {0});
  add_tied_name(target, "head.w");
  CHECK(placed(target, {.place = {{"head", "cuda:1"}}}) == "cuda:1 cuda:1");
  CHECK_FAILS(placed(target, {.place = {{"head", "cuda:1"}, {"emb", "cpu"}}}), "shares storage");
}

}  // namespace
}  // namespace pt2kit::test
