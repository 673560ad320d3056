#include "checkpoint/formats/json.h"

#include <vector>

#include "core/system/process_wide.h"

namespace restride::checkpoint {
namespace {

constexpr size_t kMaxDepth = 64;
constexpr size_t kMaxListItems = size_t{1} << 20;
/// A document takes up to 50 times its text. One that outgrew the memory would abort the process,
/// because the library's destructor allocates. The largest header of tensors fits.
constexpr size_t kMaxDocumentBytes = size_t{1} << 30;
/// What the heap gives to a list's item, a key, and a string or container.
constexpr size_t kItemBytes = 32;
constexpr size_t kKeyBytes = 96;
constexpr size_t kBoxBytes = 56;

/// Builds a document like the library's own handler, which cannot see duplicate keys or bound its
/// depth (its callback parser can, but takes quadratic time on wide objects).
class StrictBuilder {
 public:
  StrictBuilder(const Path& path, std::string_view what, bool allow_duplicates)
      : path_(path), what_(what), allow_duplicates_(allow_duplicates) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& value) { return add(std::move(value)); }
  bool start_object(size_t /*size*/) { return open(Json::object()); }
  bool start_array(size_t /*size*/) { return open(Json::array()); }
  bool end_object() { return end_array(); }
  bool end_array() {
    open_.pop_back();
    return true;
  }
  bool key(std::string& name) {
    if (!allow_duplicates_ && open_.back()->contains(name)) {
      bad_file(path_, "{} has the key {} twice", what_, quote(name));
    }
    charge(kKeyBytes);
    slot_ = &(*open_.back())[name];
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) {
    // Without the library's error id in front, or its raw quotation of the input behind.
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    const std::string cause = quote(message.substr(0, message.find("; last read")));
    bad_file(path_, "{} is not valid JSON in UTF-8: {}", what_, cause.substr(1, cause.size() - 2));
  }

  Json root;

 private:
  void charge(size_t bytes) {
    bytes_ += bytes;
    if (bytes_ > kMaxDocumentBytes) {
      bad_file(path_, "{} has more values than fit in {} bytes of memory, which is the limit",
               what_, kMaxDocumentBytes);
    }
  }
  bool add(Json value) {
    if (value.is_structured() || value.is_string()) charge(kBoxBytes);
    if (!open_.empty() && open_.back()->is_array()) {
      if (open_.back()->size() == kMaxListItems) {
        bad_file(path_, "{} has a list of over {} items, which is the limit", what_, kMaxListItems);
      }
      charge(kItemBytes);
      slot_ = &open_.back()->emplace_back();
    }
    *slot_ = std::move(value);
    return true;
  }
  bool open(Json container) {
    if (open_.size() == kMaxDepth)
      bad_file(path_, "{} nests deeper than {} levels", what_, kMaxDepth);
    add(std::move(container));
    open_.push_back(slot_);
    return true;
  }

  const Path& path_;
  std::string_view what_;
  bool allow_duplicates_;
  std::vector<Json*> open_;
  Json* slot_ = &root;
  size_t bytes_ = 0;
};

Json parse(std::string_view text, const Path& path, std::string_view what, bool allow_duplicates) {
  StrictBuilder builder(path, what, allow_duplicates);
  Json::sax_parse(text, &builder);
  return std::move(builder.root);
}

std::string replace_non_finite(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    size_t word = 0;
    for (const std::string_view name : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text.starts_with(name)) word = name.size();
    }
    const size_t step = word > 0 ? word : std::min<size_t>(text[0] == '\\' ? 2 : 1, text.size());
    in_string ^= text[0] == '"';
    result += word > 0 ? "null" : text.substr(0, step);
    text.remove_prefix(step);
  }
  return result;
}

}  // namespace

Json parse_json(std::string_view text, const Path& path, std::string_view what) {
  return parse(text, path, what, /*allow_duplicates=*/false);
}

std::string read_json_text(const Path& path) {
  const File file(path, File::Mode::kRead);
  if (file.size() > kMaxJsonBytes) {
    bad_file(path, "has {} bytes; the limit for JSON is {}", file.size(), kMaxJsonBytes);
  }
  return file.read_text(0, file.size());
}

Json read_json_file(const Path& path) { return parse_json(read_json_text(path), path, "it"); }

Json parse_config(std::string_view text, const Path& path) {
  return parse(replace_non_finite(text), path, "it", /*allow_duplicates=*/true);
}

const Json& member(const Json& value, std::string_view key) {
  const auto found = value.find(key);
  return found == value.end() ? process_wide([] { return Json(); }) : *found;
}

std::optional<int64_t> as_count(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > uint64_t{1} << 62) return std::nullopt;
  return value.get<int64_t>();
}

std::optional<Dims> as_dims(const Json& value) {
  if (!value.is_array() || value.size() > kMaxDims) return std::nullopt;
  Dims dims;
  for (const Json& element : value) {
    const std::optional<int64_t> count = as_count(element);
    if (!count) return std::nullopt;
    dims.push_back(*count);
  }
  return dims;
}

Json to_json(const Dims& dims) { return std::vector<int64_t>(dims.begin(), dims.end()); }

std::string excerpt(const Json& value) {
  constexpr size_t kLongest = 80;
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

}  // namespace restride::checkpoint
