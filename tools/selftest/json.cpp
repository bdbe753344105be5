#include "tools/selftest/json.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace pinwatch::selftest {
namespace {

using Json = nlohmann::ordered_json;

std::string text_of(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json rounded(std::optional<double> value, double steps) {
  return value ? Json(std::round(*value * steps) / steps) : Json();
}

std::optional<double> number_in(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<double>());
}

template <class Item, class Convert>
Json list_of(const std::vector<Item>& items, Convert convert) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(convert(item));
  return list;
}

Json json_of_times(const Times& times) {
  return {{"bytes", times.bytes},
          {"registration_ns", rounded(times.registration, 1)},
          {"bind_ns", rounded(times.bind, 1)},
          {"hit_ns", rounded(times.hit, 10)}};
}

Json json_of_result(const Result& result) {
  return {{"name", result.name},      {"verdict", result.verdict},
          {"detail", result.detail},  {"parts", list_of(result.parts, json_of_result)},
          {"facts", result.facts},    {"times", list_of(result.times, json_of_times)},
          {"seconds", result.seconds}};
}

Result result_in(const Json& json) {
  Result result{json.at("verdict").get<Verdict>(), json.at("detail").get<std::string>(),
                json.at("name").get<std::string>()};
  json.at("facts").get_to(result.facts);
  json.at("seconds").get_to(result.seconds);
  for (const Json& part : json.at("parts")) result.parts.push_back(result_in(part));
  for (const Json& row : json.at("times")) {
    result.times.push_back({row.at("bytes").get<size_t>(), number_in(row.at("registration_ns")),
                            number_in(row.at("bind_ns")), number_in(row.at("hit_ns"))});
  }
  return result;
}

Json json_of_case(const Result& one) {
  return {{"name", one.name}, {"verdict", name_of(one.verdict)}, {"detail", one.detail}};
}

Json json_of_check(const Result& check) {
  Json json = json_of_case(check);
  json["seconds"] = rounded(check.seconds, 1000);
  json["cases"] = list_of(check.parts, json_of_case);
  return json;
}

Json json_of_device(const Report::Device& device) {
  const Result& result = device.result;
  return {{"name", result.name},
          {"kind", name_of(device.kind)},
          {"verdict", name_of(result.verdict)},
          {"seconds", rounded(result.seconds, 1000)},
          {"facts", result.facts},
          {"checks", list_of(result.parts, json_of_check)},
          {"times", list_of(result.times, json_of_times)}};
}

}  // namespace

std::string encode(const Result& result) { return text_of(json_of_result(result), -1); }

Result decode(const std::string& text) { return result_in(Json::parse(text)); }

std::string to_json(const Report& report) {
  const Result conclusion = conclusion_of(report);
  Json absent = Json::object();
  for (const auto& [kind, why] : report.absent) absent[name_of(kind)] = why;
  return text_of({{"format", 1},
                  {"verdict", name_of(conclusion.verdict)},
                  {"summary", conclusion.detail},
                  {"machine", report.machine},
                  {"devices", list_of(report.devices, json_of_device)},
                  {"absent", absent}},
                 2) +
         '\n';
}

}  // namespace pinwatch::selftest
