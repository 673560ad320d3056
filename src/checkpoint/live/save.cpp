#include "checkpoint/live/save.h"

#include <numeric>

#include "checkpoint/folder/file_kinds.h"
#include "checkpoint/formats/json.h"
#include "checkpoint/formats/registry.h"
#include "checkpoint/stores/registry.h"
#include "checkpoint/stores/staging.h"
#include "checkpoint/transfer/boxes.h"
#include "checkpoint/transfer/device_buffers.h"
#include "checkpoint/transfer/file_sinks.h"
#include "checkpoint/transfer/slab_reader.h"
#include "checkpoint/transfer/transfer.h"
#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"
#include "restride/ops/ops.h"

namespace restride::checkpoint {
namespace {

constexpr int64_t kStagedAlignment = 256;

std::string pack(const Json& message) {
  std::string bytes;
  Json::to_cbor(message, bytes);
  return bytes;
}

/// Its start and its shape.
Json box_json(const Box& box) { return Json::array({to_json(box.start), to_json(box.shape)}); }

plan::Region region_in(const Json& box) {
  return plan::to_region({as_dims(box[0]).value(), as_dims(box[1]).value()});
}

/// What a rank tells rank 0 of its state.
Json describe_state(const Catalog& state) {
  Json message = {{"tensors", Json::object()}, {"items", Json::object()}, {"keys", Json::object()}};
  for (const auto& [name, tensor] : state.tensors) {
    Json boxes = Json::array();
    for (const StoredShard& shard : tensor.pieces) {
      for (const Box& box : boxes_of(*shard.region)) boxes.push_back(box_json(box));
    }
    if (boxes.empty()) {
      boxes.push_back(box_json(Box::whole(Dims::filled(tensor.shape.size(), 0))));
    }
    message["tensors"][name] = {tensor.dtype, to_json(tensor.shape), std::move(boxes)};
  }
  for (const auto& [name, item] : state.items) message["items"][name] = item.read().size();
  for (const auto& [name, keys] : state.keys) {
    Json& list = message["keys"][name];
    for (const auto& key : keys) std::visit([&](const auto& own) { list.push_back(own); }, key);
  }
  return message;
}

/// Adds a rank's state to all the earlier ranks'.
void merge_state(const Json& message, int64_t rank, Catalog& all,
                 std::map<std::string, ItemToWrite>& items) {
  for (const auto& [name, own] : message["tensors"].items()) {
    const CatalogTensor described{own[0].get<DType>(), as_dims(own[1]).value(), {}};
    CatalogTensor& tensor = all.tensors.try_emplace(name, described).first->second;
    RESTRIDE_CHECK(
        tensor.dtype == described.dtype && tensor.shape == described.shape,
        "save: tensor {} is {} {} on rank {} and {} {} on rank {}; a plain tensor is the "
        "same on all ranks",
        quote(name), to_string(tensor.dtype), to_string(tensor.shape), tensor.pieces[0].file,
        to_string(described.dtype), to_string(described.shape), rank);
    for (const Json& box : own[2]) {
      tensor.pieces.push_back({all.intern(region_in(box)), static_cast<size_t>(rank), 0});
    }
  }
  for (const auto& [name, size] : message["items"].items()) {
    items.try_emplace(name, ItemToWrite{name, rank, size.get<int64_t>()});
  }
  for (const auto& [name, list] : message["keys"].items()) {
    const auto [keys, is_new] = all.keys.try_emplace(name);
    for (size_t i = 0; is_new && i < list.size(); ++i) {
      list[i].is_string() ? keys->second.emplace_back(list[i].get<std::string>())
                          : keys->second.emplace_back(list[i].get<int64_t>());
    }
  }
}

void check_merged(const Catalog& all, const std::map<std::string, ItemToWrite>& items) {
  std::set<std::pair<std::vector<const plan::Region*>, std::string>> checked;
  for (const auto& [name, tensor] : all.tensors) {
    RESTRIDE_CHECK(!items.contains(name), "save: {} is a tensor on some ranks only", quote(name));
    if (!checked.emplace(tensor.regions(), to_string(tensor.shape)).second) continue;
    const std::optional<std::string> gap = tensor.find_gap();
    RESTRIDE_CHECK(!gap, "save: tensor {} of shape {} is not whole: {}; all its ranks must save it",
                   quote(name), to_string(tensor.shape), gap.value_or(""));
  }
}

/// One above the last number in any of the names, so that new files replace none.
int64_t first_free_number(std::span<const std::string> names) {
  int64_t number = 0;
  for (const Path name : names) {
    const std::string stem = name.stem();
    const int64_t own =
        parse_int(stem.substr(stem.find_last_not_of("0123456789") + 1)).value_or(-1);
    if (name.extension() == ".distcp" && own < INT32_MAX) number = std::max(number, own + 1);
  }
  return number;
}

/// Locking pages takes several times as long as filling them, and so does faulting them in.
Tensor staging_memory(int64_t size_bytes, bool pinned) {
  struct Kept {
    ForkSafeMutex mutex;
    std::optional<Tensor> memory;
  };
  Kept& kept = process_wide([] { return Kept(); });
  const std::scoped_lock lock(kept.mutex);
  std::optional<Tensor>& memory = kept.memory;
  if (!memory || memory->storage().use_count() > 1 || memory->nbytes() < size_bytes ||
      (pinned && !memory->is_pinned())) {
    memory.reset();
    memory = empty({size_bytes}, DType::kUInt8, {}, pinned);
  }
  return *memory;
}

}  // namespace

Save::Save(FunctionRef<LiveState()> collect, Path path, std::optional<Group> group)
    : path_(std::move(path)), ranks_("save", std::move(group)), writer_(writer_of("dcp")) {
  Json message;
  ranks_.step([&] {
    source_ = collect().catalog;
    message = describe_state(source_);
    message["path"] = Json::binary({path_.native().begin(), path_.native().end()});
  });
  const std::vector<std::string> described = ranks_.gather(pack(message));
  std::vector<std::string> shares;
  ranks_.step_on_root([&] { shares = divide(described); });
  const std::string share = ranks_.scatter(shares);
  ranks_.step([&] { take_share(share); });
}

void Save::open_output() {
  if (store_of(path_) || !path_exists(path_)) {
    output_ = begin_output(Destination::check(path_, {}), /*sync=*/true, ranks_.size() > 1);
    return;
  }
  if (!is_folder(path_)) bad_file(path_, "is a file; a checkpoint is a folder");
  path_ = std::filesystem::absolute(path_);  // the program may change its folder meanwhile
  earlier_ = list_names(path_);
  std::erase_if(*earlier_, [&](const std::string& name) {
    return !is_dcp_file(name) || name == writer_->index_name();
  });
  const Destination index{path_ / writer_->index_name()};
  output_ = std::make_unique<StagingFolder>(index, /*sync=*/true);
}

std::vector<std::string> Save::divide(const std::vector<std::string>& described) {
  Catalog all;
  std::map<std::string, ItemToWrite> by_name;
  for (int64_t rank = 0; rank < ranks_.size(); ++rank) {
    const Json message = Json::from_cbor(described[rank]);
    const Path theirs(
        std::string(message["path"].get_binary().begin(), message["path"].get_binary().end()));
    RESTRIDE_CHECK(
        theirs / "" == path_ / "",
        "save: rank 0 saves to {} and rank {} to {}; name one folder, or pass no_dist=True",
        quote(path_.native()), rank, quote(theirs.native()));
    merge_state(message, rank, all, by_name);
  }
  check_merged(all, by_name);
  keep_one_replica(all, ranks_.size());
  open_output();

  const int64_t first_number = earlier_ ? first_free_number(*earlier_) : 0;
  const std::string& folder = output_->path().native();
  std::vector<Json> shares(ranks_.size(), {{"folder", Json::binary({folder.begin(), folder.end()})},
                                           {"first", first_number},
                                           {"tensors", Json::object()},
                                           {"items", Json::array()}});
  for (const auto& [name, tensor] : all.tensors) {
    for (const StoredShard& shard : tensor.pieces) {
      const Box box = tensor.size_bytes() > 0 ? bounds(*shard.region) : Box::whole(tensor.shape);
      shares[shard.file]["tensors"][name].push_back(box_json(box));
    }
  }
  std::vector<ItemToWrite> items;
  for (const auto& [name, item] : by_name) {
    shares[item.rank]["items"].push_back(name);
    items.push_back(item);
  }
  index_ = lay_out_chunks(all, items, *writer_, {ranks_.size(), first_number});
  std::vector<std::string> names;
  int64_t size_bytes = 0;
  for (const CatalogFile& file : all.files) {
    names.push_back(file.path);
    size_bytes += file.size_bytes;
  }
  names.push_back(writer_->index_name());
  output_->announce(names, size_bytes);
  std::vector<std::string> messages;
  std::ranges::transform(shares, std::back_inserter(messages), pack);
  return messages;
}

void Save::take_share(const std::string& share) {
  const Json message = Json::from_cbor(share);
  const auto rank = static_cast<size_t>(ranks_.rank());
  for (const auto& [name, boxes] : message["tensors"].items()) {
    const CatalogTensor& held = source_.tensors.at(name);
    CatalogTensor& tensor = target_.tensors[name] = {held.dtype, held.shape, {}};
    for (const Json& box : boxes)
      tensor.pieces.push_back({target_.intern(region_in(box)), rank, 0});
  }
  std::vector<ItemToWrite> items;
  for (const std::string name : message["items"]) {
    const auto bytes = std::make_shared<const std::string>(source_.items.at(name).read());
    items.push_back({name, ranks_.rank(), std::ssize(*bytes), bytes});
  }
  lay_out_chunks(target_, items, *writer_, {ranks_.size(), message["first"].get<int64_t>()});
  const Json::binary_t& letters = message["folder"].get_binary();
  const Path folder(std::string(letters.begin(), letters.end()));
  if (!store_of(folder) && !is_folder(folder)) {
    bad_file(path_, "is not on a file system that all the ranks share; name one that is");
  }
  for (CatalogFile& file : target_.files) file.path = folder / file.path;
}

void Save::stage() try {
  Catalog staged;
  std::vector<Tensor> views;
  int64_t size_bytes = 0;
  for (const auto& [name, tensor] : target_.tensors) {
    CatalogTensor& own = staged.tensors[name] = {tensor.dtype, tensor.shape, {}};
    for (size_t i = 0; i < tensor.pieces.size() && tensor.size_bytes() > 0; ++i) {
      const plan::Region& region = *tensor.pieces[i].region;
      own.pieces.push_back({staged.intern(region), views.size(), 0});
      views.push_back(live_view(source_, source_.tensors.at(name), bounds(region)));
      size_bytes += round_up(views.back().nbytes(), kStagedAlignment);
    }
  }
  const Tensor memory = staging_memory(size_bytes, std::ranges::any_of(views, is_on_gpu));
  int64_t offset = 0;
  for (const Tensor& view : views) {
    const Layout packed = Layout::contiguous(view.shape());
    const Layout placed(packed.shape(), packed.strides(), offset / itemsize(view.dtype()));
    copy(staged.live.emplace_back(memory.storage(), placed, view.dtype()), view, is_on_gpu(view));
    offset += round_up(view.nbytes(), kStagedAlignment);
  }
  prepare_for_threads(views);  // which waits for the copies
  source_ = std::move(staged);
} catch (const std::exception&) {
  // The other ranks go on, and must hear of it.
  staging_failure_ = std::current_exception();
}

void Save::write(const ProgressFn& progress) {
  const ProgressFn beating = [&](int64_t done_bytes, int64_t total_bytes) {
    progress(done_bytes, total_bytes);
    ranks_.heartbeat();
  };
  try {
    ranks_.step([&] {
      if (staging_failure_) std::rethrow_exception(staging_failure_);
      std::vector<size_t> files(target_.files.size());
      std::iota(files.begin(), files.end(), 0);
      for (CatalogFile& file : target_.files) {
        if (!store_of(file.path)) create_with_literals(file, "");
      }
      Catalog source = std::move(source_);  // which lets go of the tensors, also after an error
      prepare_for_threads(source.live);
      write_files(source, target_, files, WorkBudget::within(kDefaultMemoryBytes), beating);
      sync_files(target_.files, files, beating);
    });
    ranks_.step_on_root([&] { commit(); });
  } catch (...) {
    output_.reset();  // now, since an error may keep this object alive
    throw;
  }
}

void Save::commit() {
  write_file(output_->path() / writer_->index_name(), writer_->index(index_));
  if (!earlier_) {
    output_->commit([] {});
  } else {
    static_cast<StagingFolder&>(*output_).commit_index();
    std::error_code ignored;
    for (const std::string& name : *earlier_) std::filesystem::remove(path_ / name, ignored);
  }
  output_.reset();
}

}  // namespace restride::checkpoint
