// Images, kept in the plugin's home by their hash. dsh's own store decodes them with a native add-on;
// this one reads only the header.
import { hash } from 'node:crypto'
import fs from 'node:fs/promises'
import path from 'node:path'
import Attachments, { AttachmentError, AttachmentId } from '@deepseek-ai/dsh-attachment'
import { imageMeta } from 'image-meta'
import { dshHomePath } from '../loading/values.js'

/** @typedef {import('@deepseek-ai/dsh-attachment').SaveImageAttachment} Image */

/** @type {Record<string, import('@deepseek-ai/dsh-attachment').ImageMediaType>} */
const MEDIA_TYPES = { png: 'image/png', jpg: 'image/jpeg', webp: 'image/webp', gif: 'image/gif' }
/** dsh's defaults. */
const LIMITS = {
  maxImageBytes: 3.5 * 1024 * 1024,
  maxImagesPerMessage: 20,
  maxMessageImageBytes: 100 * 1024 * 1024,
  maxImagePixels: 4e7,
  maxImageDimension: 2000,
  mediaTypes: Object.values(MEDIA_TYPES),
}

/** @param {string} id */
const fileOf = id => dshHomePath('attachments', path.basename(id).replace('sha256:', ''))

/** @param {Uint8Array} data */
function readHeader(data) {
  try {
    return imageMeta(data)
  } catch (cause) {
    throw new AttachmentError('The data is not an image.', 'INVALID_IMAGE', { cause })
  }
}

export default class HomeAttachments extends Attachments {
  /**
   * @param {import('@deepseek-ai/cordis').Context} ctx
   * @param {Partial<typeof LIMITS>} config
   */
  constructor(ctx, config) {
    super(ctx)
    this.imageLimits = { ...LIMITS, ...config }
  }

  /** @param {Image} image */
  measure({ data, mediaType }) {
    const { maxImageBytes, maxImageDimension, maxImagePixels } = this.imageLimits
    if (data.byteLength > maxImageBytes)
      throw new AttachmentError(`The image is over ${maxImageBytes} bytes.`, 'IMAGE_TOO_LARGE')
    const { type = '', width = 0, height = 0 } = readHeader(data)
    if (MEDIA_TYPES[type] !== mediaType)
      throw new AttachmentError(`The image is ${type}, not ${mediaType}.`, 'IMAGE_TYPE_MISMATCH')
    if (width * height > maxImagePixels)
      throw new AttachmentError(`The image has over ${maxImagePixels} pixels.`, 'IMAGE_TOO_MANY_PIXELS')
    if (Math.max(width, height) > maxImageDimension) {
      throw new AttachmentError(
        `A side of the image is over ${maxImageDimension} pixels.`,
        'IMAGE_DIMENSION_TOO_LARGE',
      )
    }
    return { mediaType, bytes: data.byteLength, width, height }
  }

  /**
   * @override
   * @param {Image} image
   */
  async validateImage(image) {
    this.measure(image)
  }

  /**
   * @override
   * @param {Image} image
   */
  async saveImage(image) {
    const facts = this.measure(image)
    const attachmentId = AttachmentId(`sha256:${hash('sha256', image.data)}`)
    const draft = fileOf(crypto.randomUUID())
    await fs.mkdir(path.dirname(draft), { recursive: true })
    await fs.writeFile(draft, image.data)
    await fs.rename(draft, fileOf(attachmentId))
    return image.name
      ? { attachmentId, ...facts, name: path.basename(image.name) }
      : { attachmentId, ...facts }
  }

  /**
   * @override
   * @param {import('@deepseek-ai/dsh-attachment').ImageAttachmentRef} ref
   * @param {AbortSignal} [signal]
   */
  async readImage(ref, signal) {
    return { ref, data: await fs.readFile(fileOf(ref.attachmentId), { signal }) }
  }
}
