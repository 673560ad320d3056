#include "checkpoint/live/save.h"

#include <numeric>

#include "checkpoint/folder/file_kinds.h"
#include "checkpoint/formats/registry.h"
#include "checkpoint/live/save_messages.h"
#include "checkpoint/live/snapshot.h"
#include "checkpoint/stores/registry.h"
#include "checkpoint/stores/staging.h"
#include "checkpoint/transfer/device_buffers.h"
#include "checkpoint/transfer/file_sinks.h"
#include "checkpoint/transfer/transfer.h"

namespace restride::checkpoint {
namespace {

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

}  // namespace

Save::Save(FunctionRef<LiveState()> collect, Path path, std::optional<Group> group)
    : path_(std::move(path)), ranks_("save", std::move(group)), writer_(writer_of("dcp")) {
  std::string own;
  ranks_.step([&] {
    source_ = collect().catalog;
    own = describe_state(source_, path_);
  });
  const std::vector<std::string> described = ranks_.gather(own);
  std::vector<std::string> shares;
  ranks_.step_on_root([&] { shares = divide(described); });
  const std::string share = ranks_.scatter(shares);
  ranks_.step([&] { take_share(share); });
}

int64_t Save::open_output() {
  if (store_of(path_) || !path_exists(path_)) {
    output_ = begin_output(Destination::check(path_, {}), /*sync=*/true, ranks_.size() > 1);
    return 0;
  }
  if (!is_folder(path_)) bad_file(path_, "is a file; a checkpoint is a folder");
  const std::string index = writer_->index_name();
  std::vector<std::string> earlier = list_names(path_);
  std::erase_if(earlier, [&](const auto& name) { return !is_dcp_file(name) || name == index; });
  output_ = begin_beside_index(path_ / index, earlier);
  return first_free_number(earlier);
}

std::vector<std::string> Save::divide(const std::vector<std::string>& described) {
  MergedState all = merge_states(described, path_);
  keep_one_replica(all.catalog, ranks_.size());
  const ChunkedFiles files{ranks_.size(), open_output()};
  std::vector<std::string> shares = describe_shares(all, output_->path(), files);
  index_ = lay_out_chunks(all.catalog, all.items, *writer_, files);
  std::vector<std::string> names;
  int64_t size_bytes = 0;
  for (const CatalogFile& file : all.catalog.files) {
    names.push_back(file.path);
    size_bytes += file.size_bytes;
  }
  names.push_back(writer_->index_name());
  output_->announce(names, size_bytes);
  return shares;
}

void Save::take_share(const std::string& message) {
  SaveShare share = read_share(message, source_, ranks_.rank());
  if (!store_of(share.folder) && !is_folder(share.folder)) {
    bad_file(path_, "is not on a file system that all the ranks share; name one that is");
  }
  target_ = std::move(share.target);
  lay_out_chunks(target_, share.items, *writer_, {ranks_.size(), share.first_number});
  for (CatalogFile& file : target_.files) file.path = share.folder / file.path;
}

void Save::stage() try {
  source_ = take_snapshot(source_, target_);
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
  output_->commit([] {});
  output_.reset();
}

}  // namespace restride::checkpoint
